"""Small inputs that would expand without end. Each is sized so that a missing limit fails and does not hang."""

import pytest
from omegaconf import OmegaConf
from support.importing import imported

from mm_rl import InputError, load_config
from mm_rl.config.limits import counted_references

LAUNCH = "\npython -m verl.trainer.main_ppo actor_rollout_ref.rollout.n=4"


def doubling(first, step, times):
    """Entries a0, a1 and so on, where each repeats the one before, for which `@` stands."""
    return [f"a0{first}", *(f"a{n + 1}{step}".replace("@", f"a{n}") for n in range(times))]


def recipe(lines):
    return "megatron_training:\n  chat_template_kwargs:\n" + "".join(f"    {line}\n" for line in lines)


RECIPES = {
    "text": (recipe(doubling(": " + "x" * 9000, ": ${.@}${.@}", 8)), "1,000,000 characters"),
    "empty text": (recipe(doubling(": ''", ": " + "${.@}" * 40, 30)), "1,000 references"),
    "lists": (recipe(doubling(": [" + "1," * 500 + "]", ": ['${..@}', '${..@}']", 7)), "10,000 values"),
    "resolvers": (recipe(doubling(": " + "x" * 9000, ": ${oc.select:.@}${oc.select:.@}", 8)), "characters"),
    "computed keys": (recipe(["k: a", "a: " + "x" * 90000, "b: " + "${.${.k}}" * 20]), "characters"),
    "a circle of lists": (recipe(["a: ['${..b}', '${..b}']", "b: ['${..a}', '${..a}']"]), "too deep|has no value"),
    "decoded text": (recipe(doubling(": " + "x" * 9000, r": ${oc.decode:'\${.@}\${.@}'}", 8)), "characters"),
    "created lists": (recipe(doubling(": x", r""": ${oc.create:'["\${..@}","\${..@}"]'}""", 14)), "past the limit"),
    "aliased lists": (recipe(["z: &a0 [1]", *(f"b{n}: &a{n + 1} [*a{n}, *a{n}]" for n in range(15))]), "10,000 values"),
    "aliased text": (recipe(["a: &a " + "x" * 90000, "b: [" + "*a," * 20 + "]"]), "characters"),
    "depth": ("a: " + "[" * 100 + "]" * 100, "32 levels"),
    "bytes": ("#" * 2**21, "1 MiB"),
    "stages": ("stages:\n" + "".join(f"  s{n}:\n" for n in range(65)), "64 stages"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe(name, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPES[name][0])
    with pytest.raises(InputError, match=RECIPES[name][1]):
        load_config(tmp_path / "recipe.yaml")


KWARGS = "megatron_training.chat_template_kwargs."
OVERRIDES = {
    "count": ["megatron_training.seed=1"] * 1001,
    "bytes": ["megatron_training.system_prompt=" + "\u4e2d" * 40000],
    "values": [f"{KWARGS}a{n}=[" + "1," * 4000 + "]" for n in range(3)],
    "references": [KWARGS + entry for entry in doubling("=" + "x" * 9000, "=${.@}${.@}", 8)],
}


@pytest.mark.parametrize("name", OVERRIDES)
def test_overrides(name, tmp_path):
    (tmp_path / "recipe.yaml").write_text("actor_config: {load: model}")
    with pytest.raises(InputError, match="past the limit"):
        load_config(tmp_path / "recipe.yaml", OVERRIDES[name])


FOREIGN = {
    "env": "RL_BASE_MODEL=m\nA=xxxxxxxx\n" + "A=${A}${A}\n" * 20,
    "env, many copies": "RL_BASE_MODEL=m\nA=" + "x" * 90000 + "\n" + "B=${A}\n" * 20,
    "shell, many copies": "A=" + "x" * 9000 + "\n" + "B=$A$A$A$A\n" * 100 + LAUNCH,
    "shell array": "A=(" + "x" * 900 + ")\n" + 'B+=("${A[@]}" "${A[@]}" "${A[@]}" "${A[@]}")\n' * 400 + LAUNCH,
    "shell replacement": "A=" + "x" * 5000 + "\nB=${A//x/$A}" + LAUNCH,
    "shell pattern": "A=" + "x" * 20000 + "\nB=${A##*y}" + LAUNCH,
    "shell words": ": " * 60000 + LAUNCH,
    "hydra": LAUNCH + "".join(f" '{entry}'" for entry in doubling("=" + "x" * 9000, "=${@}${@}", 8)),
    "easyr1": "worker:\n" + "".join(f"{entry}\n" for entry in doubling(": " + "x" * 9000, ": ${@}${@}", 8)),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_an_imported_file(name, tmp_path):
    with pytest.raises(InputError, match="the limit of"):
        imported(FOREIGN[name], tmp_path)


def test_counting_changes_no_value(monkeypatch):
    monkeypatch.setenv("RANK_OF_TEST", "8")
    tree = {
        "n": 3, "k": "n", "list": [1, {"a": "${n}"}], "copy": "${list}", "joined": "${n}${k}-${list[1].a}}",
        "computed": "${${k}}", "escaped": r"\${n} \\${n}", "default": "${oc.select:absent,'}${n}'}",
        "decoded": "${oc.decode:${oc.env:RANK_OF_TEST}}", "none": None, "to_none": "${none}", "wide": "\U0001f600${n}",
        "text": "[1, 2]", "decoded_key": "${oc.decode:${text}}", "decoded_text": r"${oc.decode:'[\${n}, 2]'}",
        "created": "${oc.create:{a: ${n}}}", "created_text": "${oc.create:${text}}", "nothing": "${oc.decode:null}",
    }  # fmt: skip
    with counted_references(tree, "it") as counted:
        found = OmegaConf.to_container(OmegaConf.create(counted), resolve=True)
    assert found == OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
