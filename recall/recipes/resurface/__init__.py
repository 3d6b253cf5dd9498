"""The main recipe: an adapter that wins recall back, distilled from a frozen teacher."""
