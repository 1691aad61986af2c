"""Benchmarks and the papers' tables. Run them from the checkout: python -m experiments.NAME"""
