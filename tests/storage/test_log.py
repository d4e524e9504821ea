"""A group commit stores each batch as a separate commit would."""

import json

from monteq.schemas.queries import BatchQuery, ReceiptsQuery
from monteq.services import batches
from tests.support.api import make_episode

TAGS = [None, "NULL", "a,b", "{x}", 'say "x"', "back\\slash", " é ", "%s", "'"]
REWARDS = [0.1, -0.0, 5e-324, 1e100, -1e100, 1 / 3, 2.0**53 + 2, 1e-7, 0.0]


def test_group_commit_preserves_tags_keys_rewards_and_episodes(open_context):
    context = open_context()
    grouped, separate = (context.add_learner(name, {"size": 9}) for name in ("together", "apart"))
    entries = []
    for state, (tag, reward) in enumerate(zip(TAGS, REWARDS, strict=True)):
        body = json.dumps({"episodes": [make_episode([state], [1], [reward])]}).encode()
        entries.append(batches.prepare_log_entry(context, grouped, body, BatchQuery(tag=tag), tag))
    batches.accept_batches(context, [(grouped.id, entry) for entry in entries])
    for entry in entries:
        batches.accept_batches(context, [(separate.id, entry)])

    receipts = batches.list_receipts(context, "together", ReceiptsQuery()).batches
    assert [receipt.tag for receipt in receipts] == TAGS
    assert [receipt.min_reward for receipt in receipts] == REWARDS
    for sequence in range(1, len(TAGS) + 1):
        assert batches.export_batch_as_arrow(
            context, grouped, sequence
        ) == batches.export_batch_as_arrow(context, separate, sequence)
    repeated = batches.accept_batches(context, [(grouped.id, entry) for entry in entries[1:]])
    assert [row["sequence"] for row in repeated] == list(range(2, len(TAGS) + 1))
