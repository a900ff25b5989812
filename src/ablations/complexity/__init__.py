"""Table 1 of the paper: `measure` the layers, `fit` their orders, and `tabulate` them."""
