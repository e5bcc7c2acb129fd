"""The autograd code that the back ends share. For each op, a back end brings a forward and a backward kernel."""
