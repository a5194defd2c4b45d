"""Tuning a released model on one hospital's patients, without noise, for use in that hospital."""
