# Muon's steps are scaled to the size of AdamW's, so a rate carries over. This one is for a few million parameters.
name: muon
lr: 3.0e-3
schedule: wsd
warmup_steps: 50
final_lr_ratio: 0.0
