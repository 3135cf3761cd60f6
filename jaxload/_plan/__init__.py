"""Stage 2, plan: a step gives positions in the shape of a batch, and this process its share of them."""
