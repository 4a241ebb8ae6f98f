"""Products whose sparse values change on each call: sparse by dense, and dense by dense at a mask."""
