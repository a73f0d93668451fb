"""Whole training recipes: mixed corpora, schedules and ops, on the plan, sampler and loader of `Dataset`."""
