# torchvision's Faster R-CNN from COCO weights, with two unlabeled images for each labeled image.
model: fasterrcnn_resnet50_fpn
steps: 20000
unlabeled_ratio: 2
