"""Weights on disk: conversion, save and resume. Internal."""
