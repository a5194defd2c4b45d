"""The one kind of round: public state out, a bounded contribution from each, a noisy sum back."""
