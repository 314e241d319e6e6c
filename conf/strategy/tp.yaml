name: tp
