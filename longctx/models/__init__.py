"""Plain `nn.Module`s behind one interface, `LanguageModel`. A family is a folder; `registry` lists them."""
