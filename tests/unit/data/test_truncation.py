import pytest
from support.material import recipe

from mm_rl import InputError
from mm_rl.data.dataset import open_dataset
from mm_rl.data.left_out import RowWarnings
from mm_rl.data.prompts import truncate
from mm_rl.data.skips import SkipTracker
from mm_rl.models.assets import load_prompt_encoder


@pytest.mark.parametrize(("place", "kept"), [("left", [6, 7, 8, 9]), ("right", [0, 1, 2, 3]), ("middle", [0, 1, 8, 9])])
def test_text_is_cut_at_the_named_place(place, kept):
    assert truncate(range(10), (), 4, place) == (kept, ())
    assert truncate(range(4), (), 4, place) == ([0, 1, 2, 3], ())


def test_an_image_and_its_delimiters_stay():
    assert truncate(range(10), ((3, 2),), 6, "left") == ([2, 3, 4, 5, 8, 9], ((1, 2),))
    assert truncate(range(10), ((3, 2),), 5, "right") == ([0, 2, 3, 4, 5], ((2, 2),))
    assert len(truncate(range(10), ((3, 2),), 3, "left")[0]) == 10


def test_the_key_cuts_rows_or_stops_the_run(qwen, mixed_rows):
    def opened(**keys):
        config = recipe(load=qwen(), data_path=mixed_rows, **keys)
        encoder = load_prompt_encoder(config.model, config.data)
        return config, encoder, open_dataset(config.data, encoder.tokenizer).training

    (_, whole, rows), (_, cut, _) = opened(), opened(truncation="left", max_prompt_length=14)
    assert cut.encode(rows[5]).token_ids.tolist() == whole.encode(rows[5]).token_ids[-14:].tolist()
    assert len(cut.encode(rows[0]).token_ids) == 14 and len(cut.encode(rows[0]).images) == 1
    config, encoder, rows = opened(truncation="error", max_prompt_length=30, max_dropped_row_share=0.9)
    with pytest.raises(InputError, match=r"rl_config\.truncation"):
        SkipTracker(len(rows), config.data, print).probe(rows, encoder, RowWarnings(print))


def test_the_template_can_be_left_out_or_given_variables(qwen, mixed_rows, tmp_path):
    def text(folder, **keys):
        config = recipe(load=qwen(), tokenizer_name_or_path=folder, data_path=mixed_rows, max_samples=2, **keys)
        encoder = load_prompt_encoder(config.model, config.data)
        rows = open_dataset(config.data, encoder.tokenizer).training
        assert len(rows) == 2
        return encoder.tokenizer.decode(encoder.encode(rows[1]).token_ids)

    assert text(qwen(), apply_chat_template=False) == "Find x.Find x."
    for path in qwen().glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    (tmp_path / "chat_template.jinja").write_text("{{ 'think' if enable_thinking else 'answer' }}")
    assert text(tmp_path, chat_template_kwargs={"enable_thinking": True}) == "think"
