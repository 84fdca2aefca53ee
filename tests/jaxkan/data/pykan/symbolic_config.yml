affine_trainable: true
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
- - cos
  - '0'
  - '0'
- - '0'
  - x^2
  - '0'
symbolic.funs_name.1:
- - '0'
  - tanh
symbolic_enabled: true
width:
- - 3
  - 0
- - 2
  - 0
- - 1
  - 0
