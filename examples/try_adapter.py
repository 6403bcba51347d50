"""Loads a trained adapter with stock peft, and asks it something that it has not seen."""

import sys

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

folder = sys.argv[1]
model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
prompt = tokenizer("Remind me: chess match, Friday, 6:30 pm, the school.\n", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=48)[0], skip_special_tokens=True))
