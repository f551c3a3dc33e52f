name: pt
