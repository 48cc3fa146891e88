"""Write Geometry3K as train.parquet and test.parquet, with the diagrams embedded."""

from mm_rl.data.prepare import prepare

TEMPLATE = "{prompt}\nWork the problem out between <think> and </think>, then give the result in \\boxed{}."

if __name__ == "__main__":
    prepare(
        __doc__,
        hub_name="hiyouga/geometry3k",
        data_source="hiyouga/geometry3k",
        verifier="geo3k",
        out="data/geo3k",
        splits=("train", "test"),
        template=TEMPLATE,
    )
