"""The training study: should a head that has AdamW switch?"""
