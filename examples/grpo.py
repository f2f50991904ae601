"""GRPO on a tiny language model that learns to write three digits backwards. Each right digit is rewarded."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import fulmen

LENGTH, PROMPTS, GROUP, CLIP = 3, 16, 8, 0.2
EQUALS = 10  # The token after a prompt. The others are the digits.


def log_probs(lm, tokens):
    """Return the log-probability of each token of the answers."""
    logits = lm(input_ids=tokens[:, :-1]).logits[:, LENGTH:]
    return logits.float().log_softmax(-1).gather(-1, tokens[:, LENGTH + 1 :, None])[..., 0]


def collect(module, number):
    digits = torch.randint(10, (PROMPTS, LENGTH), device=module.device).repeat_interleave(GROUP, 0)
    prompts = torch.nn.functional.pad(digits, (0, 1), value=EQUALS)
    tokens = module.lm.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=LENGTH, do_sample=True)
    reward = (tokens[:, LENGTH + 1 :] == digits.flip(1)).float().mean(1).view(PROMPTS, GROUP)
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    module.log("reward", reward.mean(), prog_bar=True)
    rows = zip(tokens, log_probs(module.lm, tokens), advantage.flatten(), strict=True)
    return [{"tokens": one, "old_log_probs": old, "advantage": gain} for one, old, gain in rows]


def forward(self, batch, stage):
    ratio, advantage = (log_probs(self.lm, batch["tokens"]) - batch["old_log_probs"]).exp(), batch["advantage"][:, None]
    return {"loss": -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds")
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()
    run_dir, steps = (Path("runs/grpo-quick"), 300) if args.quick else (Path("runs/grpo"), 1500)

    torch.manual_seed(0)
    plain = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | {
        "bos_token_id": None,
        "eos_token_id": None,
    }
    lm = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_positions=8, n_embd=64, n_layer=2, n_head=4, **plain))
    module = fulmen.Module(forward=forward, lm=lm, optim={"type": "AdamW", "lr": 5e-4})
    data = fulmen.DataModule(fulmen.Rollouts(collect, reuse=2), batch_size=64)
    options = {"max_steps": steps, "gradient_clip_val": 1, "save_every": 50, "devices": args.devices}
    if fulmen.fit(module, data, run_dir=run_dir, **options).trainer.is_global_zero:
        rewards = [reward for _, reward in fulmen.Run(run_dir).history["reward"]]
        print(f"reward {sum(rewards[:10]) / 10:.3f} in the first ten rounds, {sum(rewards[-10:]) / 10:.3f} in the last")


if __name__ == "__main__":
    main()
