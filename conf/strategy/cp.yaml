name: cp
