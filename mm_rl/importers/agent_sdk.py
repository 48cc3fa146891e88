"""An AgentSDK config: a verl trainer, the math agent and an inference service, which become one run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mm_rl.config.addresses import address_fault
from mm_rl.config.files import read_mapping
from mm_rl.errors import InputError
from mm_rl.importers import hydra
from mm_rl.importers.draft import Draft
from mm_rl.importers.foreign import Foreign, Secrets
from mm_rl.importers.verl import BUILT_IN_CONFIG, note_stale_samples, translate_verl_run
from mm_rl.importers.verl_actor import translate_actor
from mm_rl.importers.verl_tables import ROLLOUT, account_for_the_rest

_TRAIN, _AGENT, _INFER = (f"{name}_instances.0.executor_kwargs." for name in ("train", "agent", "infer"))
_SYSTEM_PROMPT = (
    "Solve the math problem step by step. Use the python tool for calculations. Put the final answer in \\boxed{}."
)


def read_agent_config(
    path: Path, arguments: Sequence[str], secrets: Secrets, ignored: Sequence[str]
) -> tuple[Foreign, Draft]:
    """The arguments are Hydra's overrides."""
    source, draft = Foreign(_settings(read_mapping(path, "config"), arguments), secrets, ignored), Draft()
    verl, rollout = source.within("verl_conf."), source.within(_TRAIN + "rollout_config.")
    _data(verl, draft)
    translate_actor(verl, draft)
    _agent(source, draft)
    _placement(source, draft)
    translate_verl_run(verl, draft)
    _repeated(verl, rollout, draft)
    _without_effect(source, verl, rollout, draft)
    account_for_the_rest(verl, draft)
    source.refuse_the_rest()
    return source, draft


def _settings(tree: Mapping[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
    for name in ("train_instances", "agent_instances", "infer_instances"):
        if not isinstance(tree.get(name), list) or len(tree[name]) != 1:
            raise InputError(f"{name} must list exactly one service, as a recipe has one of each kind.")
    # Of Hydra's templates, only the defaults of verl's own are known.
    templates = tree.get("defaults") or []
    for template in templates if isinstance(templates, list) else [templates]:
        if template != "_self_" and not BUILT_IN_CONFIG.fullmatch(str(template).partition("@")[0]):
            raise InputError(f"defaults names {template}, whose settings are not known. Write them into the config.")
    values = hydra.overridden(hydra.flatten({**tree, "defaults": list(map(str, templates))}), arguments)
    if values.pop(_TRAIN + "train_config", "${verl_conf}") != "${verl_conf}" or "verl_conf" not in tree:
        raise InputError("only the verl trainer can be imported. Put its settings in verl_conf, as train_config does.")
    return hydra.resolved(values)


def _data(verl: Foreign, draft: Draft) -> None:
    loader, section = verl.within("extras.data_loader."), "extras.data_loader."
    if not draft.carry("data_path", verl, "extras.data_loader.train_data_path data.train_files", str):
        loader.fault("train_data_path", "is not set. Name the training data")
    draft.carry("val_data_path", verl, "extras.data_loader.test_data_path data.val_files", str)
    draft.set("decode_prompt_ids", True, "token ids go back to text, for the agent's prompt around them")
    for name, kind in (("split", str), ("seed", int), ("no_shuffle", bool)):
        draft.carry(name, verl, section + name, kind)
    draft.carry("global_batch_size", verl, "data.train_batch_size extras.data_loader.global_batch_size", int, 1024)
    draft.carry("n_samples_per_prompt", verl, f"rollout.n {ROLLOUT}n", int, 1)
    draft.carry("train_iters", verl, "total_train_steps extras.data_loader.train_iters", int)
    loader.only("is_pairwise_dataset", (False,), "rows hold a prompt and an answer")
    verl.only("extras.consumed_train_samples", (0,), "a run finds its place in the data by its checkpoint")


def _agent(source: Foreign, draft: Draft) -> None:
    agent, sampling = source.within(_AGENT + "agent_engine_kwargs."), source.within(_AGENT + "infer_service_params.")
    source.only(_AGENT + "agent_engine", ("rllm",), "other agents' code does not run here")
    agent.only("agent_name", ("math",), "only the math agent is built in; see agent_config.tools for your own")
    agent.only("simplify_think_content", (False,), "earlier turns stay as they were sampled")
    agent.only("token_in_token_out", (True,), "sampled tokens are never tokenised again")
    agent.only("overlong_filter", (False,), "episodes that are cut short are trained on")
    draft.set("system_prompt", _SYSTEM_PROMPT)
    draft.set("tools", ["python"], "the math agent's")
    draft.set("verifier_function", ["math_agent"], "the math agent's")
    draft.carry("max_turns", agent, "env_args.max_steps", int, 5)
    draft.carry("tool_timeout", agent, "env_args.tool_timeout", float, 200)
    limits = f"{_AGENT}agent_engine_kwargs.env_args.trajectory_timeout {_TRAIN}rollout_config.trajectory_timeout"
    draft.set("episode_timeout", source.get(limits, float, 7200), "trajectory_timeout")
    prompt = draft.carry("max_prompt_length", agent, "max_prompt_length", int, 8192)
    draft.set("truncation", "error", "as in AgentSDK")
    if (context := agent.get("max_model_len", int, 32768)) <= prompt:
        agent.fault("max_model_len", f"must be above max_prompt_length ({prompt})")
    draft.set("max_tokens", context - prompt, "all turns and results: max_model_len less max_prompt_length")
    draft.set("max_turn_tokens", sampling.get("max_tokens", int), "infer_service_params.max_tokens")
    for name, kind in (("temperature", float), ("top_p", float), ("top_k", int), ("min_p", float)):
        draft.set(f"sampling_config.{name}", sampling.get(name, kind), f"infer_service_params.{name}")
    cut = "verl_conf.extras.data_loader.seq_length"
    if (length := source.get(cut, int, prompt)) < prompt:
        draft.set("seq_length", length, "data_loader.seq_length")
        draft.set("is_multimodal", False, "so that seq_length cuts the prompts")
    elif source.given(cut):
        source.without_effect[cut] = "max_prompt_length limits the prompts"


def _placement(source: Foreign, draft: Draft) -> None:
    engine, rollout = source.within(_INFER + "engine_kwargs."), source.within(_TRAIN + "rollout_config.")
    disaggregated = source.choice(_TRAIN + "work_mode", {"one_step_off": True, "hybrid": False}, "hybrid")
    tp = draft.carry("infer_tensor_parallel_size", engine, "tensor_parallel_size", int, 1)
    if engine.get("enable_expert_parallel", bool, False):
        draft.set("infer_expert_parallel_size", tp, "enable_expert_parallel, within one replica")
    engine.skip("expert_parallel_size", "layout: experts are spread over one replica's ranks, not over several")
    if not disaggregated:
        memory = f"verl_conf.{ROLLOUT}gpu_memory_utilization"
        draft.set("gpu_memory_utilization", source.get(memory, float), "rollout.gpu_memory_utilization")
        engine.skip("data_parallel_size *_server*", "feature off: work_mode is hybrid")
        return
    draft.set("use_integrated_worker", False, "work_mode: one_step_off")
    ranks = tp * engine.get("data_parallel_size", int, 1)
    draft.set("rollout_resource.num_npus", ranks, "the infer service's tensor x data parallel size")
    draft.set("max_staleness", 0 if rollout.get("use_on_policy", bool, False) else 1, "work_mode and use_on_policy")
    verl = source.within("verl_conf.")
    draft.carry("partial_rollout", verl, "async_training.partial_rollout", bool)
    draft.carry("use_engine_logprobs", verl, "async_training.use_rollout_log_probs", bool)
    note_stale_samples(draft)
    _servers(engine, draft, ranks)
    draft.carry("weights_dir", verl, "extras.weight_save_dir", str)
    draft.carry("keep_last_weights", verl, "extras.delta", int)


def _servers(engine: Foreign, draft: Draft, ranks: int) -> None:
    names = ("chat_server", "prefill_server_list", "decode_server_list")
    addresses = {name: engine.get(name, list[str], []) for name in names}
    for name, listed in addresses.items():
        if fault := next(filter(None, map(address_fault, listed)), None):
            engine.fault(name, fault)
            return
    unfilled = [name for name in names if any(urlsplit(one).hostname in ("0.0.0.0", "::") for one in addresses[name])]
    chat, controlled = addresses[names[0]], addresses[names[1]] + addresses[names[2]]
    if not chat or names[0] in unfilled:
        draft.set("servers", [], "none: mm_rl starts the engines. List `vllm serve` addresses to use yours")
        draft.notes.append(
            f"chat_server is empty or the placeholder 0.0.0.0, so mm_rl runs the engines itself, on {ranks} "
            "further ranks. To use servers that you start, list them in generate_config.servers."
        )
    elif unfilled:
        engine.fault(unfilled[0], "still holds the placeholder 0.0.0.0. Give the server's address, or an empty list")
    else:
        draft.set("servers", chat, "chat_server")
        draft.set("control_servers", controlled if set(controlled) - set(chat) else None, "prefill and decode servers")


def _repeated(verl: Foreign, rollout: Foreign, draft: Draft) -> None:
    """Check the settings of which each service gets a copy."""
    why = "the trainer's own setting is another"
    for name in ("n_samples_per_prompt", "global_batch_size", "train_iters"):
        rollout.only(name, (draft.value(name) or 0,), why)
    verl.only(
        "async_training.trigger_parameter_sync_step extras.update_weights_interval", (1,), "each update is synced"
    )
    verl.only("async_training.require_batches", (1,), "each batch is a round of its own")
    rollout.only("hybrid_batch_num", (1,), "each batch is a round of its own")
    draft.carry("trust_remote_code", rollout, "trust_remote_code", bool)
    if (tokenizer := rollout.get("tokenizer_name_or_path llm_tokenizer_path", str)) != draft.value("load"):
        draft.set("tokenizer_name_or_path", tokenizer, "rollout_config.tokenizer_name_or_path")


def _without_effect(source: Foreign, verl: Foreign, rollout: Foreign, draft: Draft) -> None:
    source.only("direct_conf.entrypoints.0.job_type", ("verl_train",), "only the verl trainer is read")
    source.only(f"{_TRAIN}train_engine {_TRAIN}rollout_config.train_backend", ("verl",), "only that trainer is read")
    if source.choice("agentic_ai.mode", {"direct": False, "serve": True, "direct_with_serve": True}, "direct"):
        draft.notes.append("The config serves its agent. Here `mm-rl serve` does that, and `mm-rl train` only trains.")
    source.skip("serve_conf.*", "training opens no port; `mm-rl serve` takes its own --host and --port")
    source.skip("hydra.* defaults", "Hydra's templates: verl's defaults are built in")
    source.skip(
        f"*_instances.0.name *_instances.0.executor_num *.resource_info direct_conf.entrypoints.0.* *_service "
        f"{_INFER}engine {_INFER}engine_kwargs.model_name {_AGENT}infer_service_params.model",
        "label: the three services are one run here",
    )
    source.skip(
        "agentic_ai.log_* *.traj_output_path *.trajectory_save_dir", "logging: logs and episodes go to the run folder"
    )
    source.skip(f"{_AGENT}*.tool_url", "the Python tool runs on the trainer's node")
    source.skip(f"{_AGENT}*.tokenizer", "the agent uses the trainer's tokenizer")
    source.skip("*.validate_num_samples *.validate_n_samples", "validation answers each validation row once")
    transport = "transport: whole groups travel by reference, and a batch's episodes all run at once"
    source.skip("*.n_parallel_agents *.dataset_additional_keys", transport)
    rollout.skip("actor_rollout_dispatch_size data_optimized", transport)
    verl.skip("extras.init_num_group_batches extras.max_queue_size extras.data_loader.num_workers", transport)
    lag = "max_staleness limits the lag, and the rollout always waits for the weights that are due"
    rollout.skip("enable_version_control wait_available_weight_timeout use_on_policy", lag)
    verl.only("async_training.compute_prox_log_prob", (False,), "the old log-probs come from one weight version")
    verl.skip("async_training.* extras.delta extras.weight_save_dir", lag)
    rollout.skip("weight_save_dir *_parallel_size", "a copy of another key, for AgentSDK's own weight transfer")
    engine_keys = "*_parallel_size gpu_memory_utilization temperature top_p top_k enforce_eager max_*"
    unused = "AgentSDK takes it from the agent and the infer service, not from verl's own rollout"
    verl.skip(" ".join(ROLLOUT + name for name in engine_keys.split()), unused)
    verl.skip("rollout.* data.gen_batch_size data.max_*_length actor_rollout_ref.hybrid_engine", unused)
