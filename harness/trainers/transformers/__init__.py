"""Hugging Face's Trainer, with accelerate, PEFT and TRL."""
