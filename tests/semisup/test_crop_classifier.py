import torch
from torch.testing import assert_close

from semidet.semisup.crop_classifier import CropClassifier

LABELS = torch.tensor([1, 2, 3] * 12)


def make_features(labels):
    """Return (N, 300) features that form one cluster per label."""
    return 4 * torch.eye(300)[labels] + 0.3 * torch.randn(len(labels), 300)


def fit_classifier(spatial, semantic, labels=LABELS):
    return CropClassifier((spatial, semantic), labels, torch.arange(len(labels)), 3)


def test_cross_validation_selects_the_informative_features():
    informative = make_features(LABELS)
    noise = torch.randn(len(LABELS), 500)
    assert fit_classifier(informative, noise).accuracy == fit_classifier(noise, informative).accuracy == 1


def test_a_pixel_descriptor_is_used_if_the_other_features_are_uninformative():
    noise = torch.randn(len(LABELS), 500)
    features = (noise, noise, noise, make_features(LABELS))
    assert CropClassifier(features, LABELS, torch.arange(len(LABELS)), 3).accuracy == 1


def test_majority_class_is_classified_as_accurately_as_rare_classes():
    labels = torch.tensor([1] * 180 + [2] * 10 + [3] * 10)
    features = make_features(labels)
    assert fit_classifier(features, features, labels).accuracy > 0.95


def test_predict_classifies_new_crops_and_separates_outliers():
    classifier = fit_classifier(make_features(LABELS), make_features(LABELS))
    features = torch.cat([make_features(torch.tensor([3, 1, 2])), torch.zeros(1, 300)])
    logits, similarity = classifier.predict((features, features))
    assert logits.shape == (4, 3)
    assert logits[:3].argmax(1).tolist() == [2, 0, 1]
    assert (similarity >= classifier.min_similarity).tolist() == [True, True, True, False]


def test_embeddings_have_unit_norm_and_omit_unused_features():
    features = (make_features(LABELS), torch.randn(len(LABELS), 50))
    classifier = fit_classifier(*features)
    assert classifier.embed(features).shape[1] in (300, 350)
    classifier._feature_weights = (1.0, 0.0)
    embeddings = classifier.embed(features)
    assert embeddings.shape == (len(LABELS), 300)
    assert_close(embeddings.norm(dim=1), torch.ones(len(LABELS)))
