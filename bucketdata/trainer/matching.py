"""Finds a transform's encoder and its target, and what kind of target that is."""

from typing import Any

from bucketdata.arrays.ragged import INT64
from bucketdata.building.build import Build
from bucketdata.fields.kind import kind_of
from bucketdata.models.heads import CAUSAL, CLASSIFIER, MASKED, head_in
from bucketdata.trainer.targets import Answers, Labels, Pieces, Spans, Target
from bucketdata.transforms.transform import Transform, active_fields, all_fields


def target_of(transform: Transform, model: Any, build: Build | None, trained_on: Build | None) -> Target:
    """What the model is to learn. `build` is `None` where the targets are not read, as in predicting."""
    encoder, field = _encoder_and_target(transform, is_needed=build is not None)
    if field is None:
        return Labels(None, encoder)
    kind = kind_of(field)
    if kind.ranges == 'spans':
        return Spans(field, encoder)
    if kind.ranges == 'answers':
        builds = (each for each in (build, trained_on) if each is not None and field in all_fields(each.transform))
        return Answers(field, encoder, allow_none=any(not each.whole(field).lengths().all() for each in builds))
    if kind.windows:
        if kind.feeds_decoder and build is None:
            raise ValueError(
                f'predict() scores {field.name!r}, so it needs transform.train(). To translate, call model.generate.'
            )
        return Pieces(field, encoder, is_shifted=kind.is_causal)
    if not kind.has_classes and (head := head_in(model, MASKED, *CAUSAL)) is not None:
        return Pieces(field, encoder, is_shifted=head_in(head, MASKED) is None)
    return Labels(field, encoder) if build is None else _labels(field, encoder, model, build)


def _encoder_and_target(transform: Transform, is_needed: bool) -> tuple[Any, Any]:
    fields: list[Any] = active_fields(transform, training=True)
    inputs = active_fields(transform, training=False)
    predicting = [field for field in fields if kind_of(field).labels_own_pieces]
    in_use = [field for field in fields if is_needed or field in inputs or field in predicting]
    sources = [field for field in in_use if kind_of(field).windows and not kind_of(field).feeds_decoder]
    others = [field for field in fields if field not in inputs and not kind_of(field).windows]
    # A treebank's transform may have further targets, such as heads. A LabelField among them is the one that is meant.
    targets = [field for field in others if kind_of(field).is_label] or list(filter(_can_be_labels, others))
    targets += predicting
    if len(sources) != 1 or (is_needed and len(targets) != 1):
        raise ValueError(
            'BucketTrainer needs one tokenizer.encoder() as the input, and one LabelField as a target, or else one '
            'SpanField, AnswerField, Field(use_vocab=False) or encoder(predict=). This transform has the inputs '
            f'{inputs}, and the targets {[field for field in fields if field not in inputs]}. Name the column of the '
            "target, as in targets=['label']. To learn the text itself, give its encoder predict='next' or, beside a "
            "source, predict='decoder'."
        )
    return sources[0], targets[0] if len(targets) == 1 else None


def _can_be_labels(field: Any) -> bool:
    kind = kind_of(field)
    return kind.has_classes or (kind.has_ids and not (kind.uses_vocab or kind.has_pieces or kind.is_chart))


def _labels(field: Any, encoder: Any, model: Any, build: Build) -> Labels:
    ids = build.whole(field)
    are_lists = all(column.has_tokens for column in ids.columns.values())
    are_floats = any(getattr(column, 'dtype', INT64).kind == 'f' for column in ids.columns.values())
    if kind_of(field).is_label:
        return Labels(field, encoder, is_by_word=are_lists)
    if kind_of(field).has_classes:
        return Labels(field, encoder, n_scores=len(field.labels))
    if are_lists:
        # Lists of floats that are all equally long are scores of the whole text.
        n_scores = ids.common_length if are_floats else None
        return Labels(field, encoder, is_by_word=n_scores is None, n_scores=n_scores or int(are_floats))
    # Whole numbers are the ids of classes, unless the model is one of regression.
    config = getattr(head_in(model, CLASSIFIER), 'config', None)
    is_regression = config is not None and (config.num_labels == 1 or config.problem_type == 'regression')
    return Labels(field, encoder, n_scores=int(are_floats or is_regression))
