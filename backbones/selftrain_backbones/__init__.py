"""The built-in backbones. They import only the public API of `selftrain`."""
