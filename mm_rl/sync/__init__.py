"""Moving weights from the actor to the engines, and verifying that they arrived."""
