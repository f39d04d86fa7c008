# COCO with 10% of the labels. docs/benchmarks.md has the commands. It has not been run in full.
labeled: ../runs/data/coco/split-10/labeled.json
unlabeled: ../runs/data/coco/split-10/unlabeled.txt
val: ../runs/data/coco/annotations/instances_val2017.json
images: ../runs/data/coco
model: fasterrcnn_resnet50_fpn
backbone: resnet50.tv_in1k  # ImageNet's weights: COCO's have seen the hidden labels
offline_labeler: none  # its DETR has seen the hidden labels too
second_opinion: none
frozen_stages: 1
steps: 180000
batch_size: 5  # on each of 8 devices
unlabeled_ratio: 4
views_a_frame: 1
image_size: [1333, 800]
scale: [0.5, 1.5]
backbone_lr: 1.0e-4
burn_in_share: 0.05
ema_decay: 0.999
baseline: false
