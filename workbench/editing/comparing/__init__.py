"""Where two models part: the output of each layer against that of its counterpart."""
