"""The optimizers. Each file has one public function, and the rule that it builds."""
