"""Fine-tuning pretrained models: what each head optimizer learns, and what it forgets."""
