"""What an audit comes to: the cost of each cause, the advice, and the words for them."""
