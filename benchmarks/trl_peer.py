"""TRL's own preparation of a file: `python -m benchmarks.trl_peer MODEL FILE PROCESSES`. It prints the seconds.

Imports and loading the model are not timed. For chat, the model's template must have `{% generation %}` marks.
"""

import sys
import time
from tempfile import TemporaryDirectory

import datasets
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer


def main(folder: str, file: str, processes: int) -> None:
    datasets.disable_progress_bars()
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with TemporaryDirectory() as scratch:
        started = time.perf_counter()
        rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=scratch)
        settings = SFTConfig(
            output_dir=scratch,
            use_cpu=True,
            bf16=False,
            report_to=[],
            max_length=None,  # which spares it the passes that truncate and filter
            assistant_only_loss="messages" in rows.column_names,
            dataset_num_proc=processes if processes > 1 else None,
        )
        SFTTrainer(model=model, args=settings, train_dataset=rows, processing_class=tokenizer)
        print(time.perf_counter() - started)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
