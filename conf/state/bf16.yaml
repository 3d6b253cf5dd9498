# A baseline: the carry is rounded to BF16, as serving engines offer it.
name: bf16
dense: bf16
