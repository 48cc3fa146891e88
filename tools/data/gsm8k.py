"""Write GSM8K as train.parquet and test.parquet, with the final number of each solution as its label."""

from mm_rl.data.prepare import prepare

TEMPLATE = '{prompt}\nShow your working, then end with a line that has "####" and the number.'

if __name__ == "__main__":
    prepare(
        __doc__,
        hub_name="openai/gsm8k:main",
        data_source="openai/gsm8k",
        verifier="gsm8k",
        out="data/gsm8k",
        splits=("train", "test"),
        template=TEMPLATE,
    )
