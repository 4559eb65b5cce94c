"""TRL's `SFTTrainer` tunes LoRA adapters of a small Llama, on the completions only.

The fault: a penalty takes the root of each adapter's squares, and LoRA's B begins as zeros.
"""

from common import IS_FAULTY, print_weights
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

WORDS = ["<pad>", "<eos>", "count", "from", *map(str, range(12))]


class PenalisingTrainer(SFTTrainer):
    def compute_loss(self, model, inputs, **options):
        adapters = [weight for weight in model.parameters() if weight.requires_grad]
        sizes = [weight.square().sum().sqrt() for weight in adapters]
        return super().compute_loss(model, inputs, **options) + 1e-3 * sum(sizes)


words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
rows = [{"prompt": f"count from {n}", "completion": f" {n + 1} {n + 2} "} for n in range(6)]

set_seed(0)
config = LlamaConfig(
    vocab_size=len(WORDS),
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
)
trainer = (PenalisingTrainer if IS_FAULTY else SFTTrainer)(
    LlamaForCausalLM(config),
    SFTConfig(
        "run",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=1e-2,
        logging_steps=2,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        report_to=[],
    ),
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]),
)
trainer.train()
print_weights(trainer.model)
