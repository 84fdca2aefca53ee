affine_trainable: false
auto_save: false
base_fun_name: silu
ckpt_path: ./model
device: cpu
grid: 3
grid_eps: 0.02
grid_range:
- -1
- 1
k: 3
mult_arity: 2
round: 0
sb_trainable: true
sp_trainable: true
state_id: 0
symbolic.funs_name.0:
- - 1/x
- - 1/x^2
- - 1/x^3
- - 1/x^4
- - 1/x^5
- - sqrt
- - 1/sqrt(x)
- - exp
- - log
- - arctanh
- - arcsin
- - arccos
symbolic_enabled: true
width:
- - 1
  - 0
- - 12
  - 0
