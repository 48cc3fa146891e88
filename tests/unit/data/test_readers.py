import csv
import io
import json
import os
import random
import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.readers import open_rows, spool
from mm_rl.errors import InputError, RowError

RECORDS = [
    {"problem": 'Is "a; b", 你好\ntwo lines?', "answer": "007", "image": "a.png"},
    {"problem": r"$\frac{1}{2}$ é", "answer": "0.5", "image": None},
]
EXPECTED = [("<image>" + RECORDS[0]["problem"], "007", ["a.png"]), (RECORDS[1]["problem"], "0.5", [])]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter):
    out = io.StringIO()
    rows = [list(RECORDS[0]), *(record.values() for record in RECORDS)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


def rows_of(path, **options):
    return open_rows(str(path), DataSettings(), **options)


def answers(path, **options):
    return [row.answer for row in rows_of(path, **options)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def line(answer):
    return json.dumps({"problem": "Q", "answer": answer}) + "\n"


TEXTS = {
    "plain.jsonl": LINES,
    "blank-lines.JSONL": "\n \n" + LINES.replace("}\n", "}\n\n").rstrip(),
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "plain.csv": table(","),
    "semicolons.csv": "sep=;\n" + table(";") + ";;\n",
    "titled.csv": "Problems, autumn term\n\n" + table(",").replace("problem,answer", "Problem, ANSWER "),
    "joined.csv": table(",").removesuffix(",\n") + "\nproblem,answer,image\n",
    "plain.tsv": table("\t"),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_text_files_as_people_save_them(tmp_path, name, encoding, end):
    rows = rows_of(write(tmp_path / name, TEXTS[name].replace("\n", end).encode(encoding)))
    assert [(row.messages[0]["content"], row.answer, [image.name for image in row.images]) for row in rows] == EXPECTED


def test_lists_in_csv_cells(tmp_path):
    text = 'prompt,answer,images\n"[{\'role\': \'user\', \'content\': \'Q\'}]",1,"[""a.png"", ""b.png""]"\n'
    row = rows_of(write(tmp_path / "a.csv", text))[0]
    assert (row.messages[0]["content"], row.images) == ("<image><image>Q", (tmp_path / "a.png", tmp_path / "b.png"))


def test_a_json_list_longer_than_the_read_buffer(tmp_path):
    sizes = random.Random(0)
    records = [{"problem": '"é😀' * sizes.choice([1, 7, 20]), "answer": i, "x": [True, -1.5e-3]} for i in range(3000)]
    records[100]["problem"] = "long" * 100_000
    rows = rows_of(write(tmp_path / "a.json", json.dumps(records, indent=0)))
    assert [row.messages[0]["content"] for row in rows] == [record["problem"] for record in records]
    assert rows[2999].origin.endswith(f"row 3000 (line {2 + 8 * 2999})")


BAD_ROWS = {
    "cut.jsonl": (line(1) + '\n{"problem": "Q\n' + line(3), "row 2 (line 3): this is not valid JSON"),
    "latex.jsonl": (line(1) + '{"problem": "\\sqrt"}\n' + line(3), "Double each backslash"),
    "deep.jsonl": (line(1) + "[" * 100_000 + "\n" + line(3), "row 2: lists and objects nest deeper"),
    "latin.csv": (b"problem,answer\nQ,1\ncaf\xe9,2\nQ,3\n", "row 2 (line 3): the text is not valid UTF-8"),
    "comma.csv": ("problem,answer\nQ,1\nIf x, then?,2\nQ,3\n", "row 2 (line 3): it has 3 cell(s)"),
    "decimal.csv": ("problem;answer\nQ;1\nQ;1,500\nQ;3\n", "row 2 (line 3): the answer 1,500 is ambiguous"),
    "spaced.csv": ("problem;answer\nQ;1\nQ;1\u00a0234,5\nQ;3\n", "234,5 is ambiguous"),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_spares_its_neighbours(tmp_path, name):
    content, message = BAD_ROWS[name]
    rows = rows_of(write(tmp_path / name, content))
    assert (len(rows), rows[0].answer, rows[2].answer) == (3, "1", "3")
    with pytest.raises(RowError, match=re.escape(message)):
        rows[1]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_an_oversized_row_is_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("MM_RL_CACHE", str(tmp_path))
    path, labels = tmp_path / f"a.{suffix}", ["1", "x" * 2**26, "3"]
    if suffix == "jsonl":
        write(path, "".join(map(line, labels)))
    else:
        pq.write_table(pa.table({"problem": ["Q"] * 3, "answer": labels}), path)
    rows = rows_of(path)
    with pytest.raises(RowError, match="row 2: the row is over the limit of 64 MiB"):
        rows[1]
    assert rows[2].answer == "3"


BAD_FILES = {
    "empty.jsonl": ("\n", "has no rows"),
    "header.csv": ("problem,answer\n", "has no rows"),
    "cut.json": ("[" + line(1), "ends before its closing ]"),
    "two.json": (f"[{line(1)}][{line(2)}]", "text follows the list"),
    "broken.json": (f"[{line(1)},\n{{problem: 1}}]", "row 2 (line 3): this is not valid JSON"),
    "comment.json": (f"// note\n[{line(1)}]", "row 1 (line 1): this is not valid JSON"),
    "quote.csv": ('problem,answer\nQ,1\n"open,2\nQ,3\n', "line 3: the quoting is broken"),
    "twice.csv": ("problem,answer,answer\nQ,1,2\n", "two columns are named answer"),
    "unmarked.csv": ("problem,answer\nQ,1\n".encode("utf-16-le"), "Save it as UTF-8"),
    "pointer.parquet": ("version 1\noid sha256:0\n", "git lfs pull"),
    "sheet.xlsx": ("PK", "Save it as one of"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_on_opening(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(InputError, match=re.escape(name) + ".*" + re.escape(message)):
        rows_of(write(tmp_path / name, content))


def test_a_mistyped_path_suggests_the_nearest(tmp_path, monkeypatch):
    write(tmp_path / "data/train.jsonl", line(1))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"Did you mean data/train\.jsonl"):
        rows_of("data/trian")


def test_parquet_from_several_threads_in_any_order(tmp_path):
    source = random.Random(1)
    images = [source.randbytes(source.choice([10, 3000, 90_000])) for _ in range(300)]
    columns = {
        "problem": pa.array([f"Q{index % 3}" for index in range(300)]).dictionary_encode(),
        "answer": pa.array([index + 0.1 for index in range(300)], pa.float32()),
        "images": [[{"bytes": image, "path": None}] for image in images],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=170)
    order = source.sample(range(300), 300)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setenv("MM_RL_CACHE", str(tmp_path))
        rows = list(pool.map(rows_of(tmp_path / "a.parquet").__getitem__, order))
    expected = [(f"<image>Q{index % 3}", f"{index}.1", (images[index],)) for index in order]
    assert [(row.messages[0]["content"], row.answer, row.images) for row in rows] == expected


READ_ALL = """
import sys
from mm_rl.config.settings.data import DataSettings
from mm_rl.data.readers import open_rows
rows = open_rows(sys.argv[1], DataSettings())
assert all(rows[index].answer == str(index) for index in reversed(range(len(rows))))
assert not {"torch", "datasets"} & set(sys.modules)
print(len(rows), open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_processes_share_one_copy_and_never_hold_a_row_group(tmp_path):
    def peak(count, processes):
        source, path = random.Random(2), tmp_path / "a.parquet"
        images = [source.randbytes(10_000) for _ in range(count)]
        pq.write_table(pa.table({"problem": ["Q"] * count, "answer": range(count), "image": images}), path)
        command, environment = [sys.executable, "-c", READ_ALL, path], os.environ | {"MM_RL_CACHE": str(tmp_path)}
        started = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(processes)]
        seen = [process.communicate()[0].split() for process in started]
        assert [int(rows) for rows, _ in seen] == [count] * processes
        return max(int(kib) for _, kib in seen) * 1024

    small, large = peak(4000, 2), peak(16_000, 1)
    assert large - small < 40e6  # The row group grew by 120 MB.
    assert len(list(tmp_path.glob("rows/*.rows"))) == 1


def test_the_copy_is_reused_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("MM_RL_CACHE", str(tmp_path))
    monkeypatch.setattr(spool, "CACHE_FROM_BYTES", 0)
    path = write(tmp_path / "a.jsonl", line(1))
    before = rows_of(path)
    (copy,) = tmp_path.glob("rows/*.rows")
    inode = copy.stat().st_ino
    assert (answers(path), copy.stat().st_ino) == (["1"], inode)
    write(path, line(22))
    assert (answers(path), before[0].answer, copy.exists()) == (["22"], "1", False)

    monkeypatch.setenv("MM_RL_CACHE", str(path))
    with pytest.raises(InputError, match="MM_RL_CACHE moves"):
        rows_of(path)


@pytest.mark.parametrize(
    ("files", "training", "validation"),
    [
        (["train.jsonl", "test.jsonl", "notes.json"], [0], [1]),
        (["gsm_test.jsonl", "gsm_val.jsonl", "Gsm_Train.jsonl", "Gsm_Train.json"], [2], [1]),
        (["data/train-00001-of-00002.jsonl", "data/train-00000-of-00002.jsonl", "data/test-0.jsonl"], [1, 0], [2]),
        (["train/0000.jsonl", "train/0001.jsonl", "test/0000.jsonl", "train/._0000.jsonl"], [0, 1], [2]),
    ],
)
def test_folders_of_splits(tmp_path, files, training, validation):
    for number, name in enumerate(files):
        write(tmp_path / name, line(number))
    assert answers(tmp_path) == list(map(str, training))
    assert answers(tmp_path, validation=True) == list(map(str, validation))


def test_a_split_is_never_guessed(tmp_path):
    for name in ("main/train", "socratic/train", "main/mini"):
        write(tmp_path / f"{name}.jsonl", line(name))
    assert answers(f"{tmp_path}/main@mini") == ["main/mini"]
    with pytest.raises(InputError, match="several sets for one split"):
        rows_of(tmp_path)
    with pytest.raises(InputError, match="no validation or test split, only train"):
        rows_of(tmp_path / "socratic", validation=True)


@pytest.fixture
def splits():
    import datasets

    def split(labels):
        images = [[Image.new("RGB", (int(label), 2))] for label in labels]
        features = datasets.Features(
            problem=datasets.Value("string"), answer=datasets.Value("string"), images=[datasets.Image()]
        )
        return datasets.Dataset.from_dict(
            {"problem": ["Q"] * len(labels), "answer": labels, "images": images}, features
        )

    return datasets.DatasetDict(train=split(["1", "2", "3"]).select([2, 0]), test=split(["4"]))


def test_a_saved_datasets_folder(tmp_path, splits):
    splits.save_to_disk(tmp_path / "saved")
    assert [Image.open(io.BytesIO(row.images[0])).width for row in rows_of(tmp_path / "saved")] == [3, 1]
    assert answers(tmp_path / "saved", validation=True) == answers(tmp_path / "saved/test") == ["4"]
    next(tmp_path.glob("saved/test/*.arrow")).unlink()
    with pytest.raises(InputError, match="Save it again"):
        rows_of(tmp_path / "saved")


def test_a_hub_name(splits, monkeypatch):
    def load_dataset(repository, subset):
        if (repository, subset) != ("someone/shapes", "main"):
            raise ConnectionError("offline")
        return splits

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert answers("someone/shapes:main") == ["3", "1"]
    assert [(row.answer, row.data_source) for row in rows_of("someone/shapes:main@test")] == [("4", "someone/shapes")]
    with pytest.raises(InputError, match=r"no file or folder here.*offline"):
        rows_of("someone/else")


class Letters:
    """Token n is character n; 0 is a special token."""

    def __len__(self):
        return 128

    def decode(self, ids, skip_special_tokens=False, **_):
        return "".join(chr(token) if token else "" if skip_special_tokens else "<s>" for token in ids)


def write_indexed(stem, sequences, code=4):
    letter = {4: "i", 5: "q", 8: "H"}[code]
    blocks = [struct.pack(f"<{len(tokens)}{letter}", *tokens) for tokens in sequences]
    count = len(blocks)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
    index += struct.pack(f"<{count}i", *map(len, sequences))
    index += struct.pack(f"<{count}q", *(sum(map(len, blocks[:at])) for at in range(count)))
    write(stem.with_suffix(".idx"), index + struct.pack(f"<{count + 1}q", *range(count + 1)))
    return write(stem.with_suffix(".bin"), b"".join(blocks))


@pytest.mark.parametrize("code", [4, 5, 8])
def test_indexed_tokens(tmp_path, code):
    prompts = write_indexed(tmp_path / "math_packed_input_ids_document", [b"\0Why?", b"\0How?!", [500]], code)
    write_indexed(tmp_path / "math_packed_labels_document", [b"1", b"-42\0", b"3"], code)
    for path in (tmp_path / "math", prompts):
        rows = rows_of(path, tokenizer=Letters())
        assert (len(rows), rows[1].prompt_ids, rows[1].answer) == (3, list(b"\0How?!"), "-42")
        assert (rows[0].messages[0]["content"], rows[0].data_source) == ("<s>Why?", "math")
    with pytest.raises(RowError, match="row 3: the id 500"):
        rows[2]


def test_faults_of_indexed_files(tmp_path):
    def refused(message, tokenizer=Letters(), **settings):  # noqa: B008
        with pytest.raises(InputError, match=message):
            open_rows(str(tmp_path / "m"), DataSettings(**settings), tokenizer=tokenizer)

    prompts = write_indexed(tmp_path / "m_packed_input_ids_document", [b"ab", b"cd"])
    refused("--model", tokenizer=None)
    refused("system_prompt cannot apply", system_prompt="Be brief.")
    refused("dataset_additional_keys")
    write_indexed(tmp_path / "m_packed_labels_document", [b"1"])
    refused("2 prompts but 1 labels")
    write(prompts, prompts.read_bytes()[:-1])
    refused("shorter than its index")
    write(prompts.with_suffix(".idx"), prompts.with_suffix(".idx").read_bytes()[:40])
    refused("not a whole Megatron index")
