# VOC07 labeled and VOC12 unlabeled. docs/benchmarks.md has the commands. It has not been run in full.
labeled: ../runs/data/VOCdevkit/VOC2007/ImageSets/Main/trainval.txt
unlabeled: ../runs/data/VOCdevkit/unlabeled.txt
val: ../runs/data/VOCdevkit/VOC2007/ImageSets/Main/test.txt
model: fasterrcnn_resnet50_fpn
backbone: resnet50.tv_in1k  # ImageNet's weights: COCO's have seen labels of the same classes
offline_labeler: none  # its DETR has seen labels of the same classes too
second_opinion: none
frozen_stages: 1
steps: 90000
batch_size: 5  # on each of 8 devices
unlabeled_ratio: 4
views_a_frame: 1
image_size: [1000, 600]
scale: [0.5, 1.5]
backbone_lr: 1.0e-4
burn_in_share: 0.05
ema_decay: 0.999
baseline: false
