"""The Prefect automation that sends the nodes' events to a webhook such as Slack's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import cast
from uuid import UUID

import httpx
from prefect.blocks.webhook import Webhook
from prefect.client.orchestration import SyncPrefectClient
from prefect.events.actions import CallWebhook
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import PrefectException

from stagein.fleet.client import ServerError
from stagein.orchestration.client import explain, quick_client

NAME = "stagein-notify"  # of the automation, and of the block that keeps the webhook's URL
EVENT_PREFIX = "stagein.dataset."
NODE_LABEL, DATASET_LABEL, KIND_LABEL = "stagein.node", "stagein.dataset", "stagein.kind"

# Every value goes through `tojson`. In `text`, Slack would take <...> for a link or a mention.
_PAYLOAD = """\
{%- set node = event.resource["stagein.node"] -%}
{%- set dataset = event.resource["stagein.dataset"] -%}
{%- set kind = event.resource["stagein.kind"] -%}
{%- set message = event.payload["message"] -%}
{%- set text = dataset ~ (" has " if kind == "failed" else " is ") ~ kind ~ " on " ~ node
    ~ ": " ~ message ~ "\\nFor the other nodes, see `stagein fleet status`." -%}
{
  "text": {{ text | replace("&", "&amp;") | replace("<", "&lt;") | replace(">", "&gt;") | tojson }},
  "mrkdwn": false,
  "event": {{ event.event | tojson }},
  "node": {{ node | tojson }},
  "dataset": {{ dataset | tojson }},
  "message": {{ message | tojson }}
}
"""


def install(webhook_url: str, kinds: list[str], every: float) -> None:
    """Makes or replaces the automation.

    For each data set and kind it sends the first event of any node, and then none for `every`
    seconds: that is what a reactive trigger does with the rest of its window.
    """
    trigger = EventTrigger(
        expect={EVENT_PREFIX + kind for kind in kinds},
        for_each={DATASET_LABEL, KIND_LABEL},
        posture=Posture.Reactive,
        threshold=1,
        within=timedelta(seconds=every),
    )
    webhook = Webhook.model_validate(
        {"url": webhook_url, "headers": {"Content-Type": "application/json"}}
    )
    with _server() as client:
        earlier = client.read_automations_by_name(NAME)
        block_id = cast("UUID", webhook.save(NAME, overwrite=True))
        automation = AutomationCore(
            name=NAME,
            description="Made by `stagein notify`, which also replaces and removes it.",
            trigger=trigger,
            actions=[CallWebhook(block_document_id=block_id, payload=_PAYLOAD)],
        )
        client.create_automation(automation)
        for one in earlier:
            client.delete_automation(one.id)


def remove() -> bool:
    """Deletes the automation and the webhook's URL. False if there was no automation."""
    with _server() as client:
        found = client.read_automations_by_name(NAME)
        for one in found:
            client.delete_automation(one.id)
        with suppress(ValueError):  # there is none
            Webhook.delete(NAME)
    return bool(found)


@contextmanager
def _server() -> Iterator[SyncPrefectClient]:
    try:
        with quick_client() as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL, PrefectException, OSError, RuntimeError) as error:
        raise ServerError(f"The Prefect server cannot be used: {explain(error)}.") from None
