"""Chat with a deployment: its collection and tools, and the user's own attachments."""

import json

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from inference.errors import Refused
from inference.passages import get_passages
from tests.support.documents import make_pdf, write_articles
from webapp.catalog import revisions
from webapp.catalog.actions import register
from webapp.catalog.models import Deployment
from webapp.chat import actions, personal
from webapp.chat.models import Attachment, Message
from webapp.chat.transfer import exporting
from webapp.datasets.models import SharedExchange
from webapp.documents.actions import delete_collection, find_collection, start_import
from webapp.documents.options import ImportOptions

TOOL = {"type": "function", "function": {"name": "get_order", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture
def import_articles(tmp_path, run_jobs):
    def run(**articles):
        start_import(ImportOptions(name="kb"), [write_articles(tmp_path / "help", **articles)])
        run_jobs()

    return run


@pytest.fixture
def deployment(mock, import_articles):
    """The deployment "support", whose model users cannot call by its own name."""
    import_articles()
    mock.set_script("private", text="An answer.")
    model = register("private", "endpoint", location=mock.url, remote_name="private")
    deployment = Deployment.objects.create(name="support")
    with revisions.lock_deployment(deployment):
        revision = revisions.add_revision(deployment, model=model, collection=find_collection("kb"), tools=[TOOL])
        revisions.activate(deployment, revision)
    return deployment


@pytest.fixture
def attach(users, signed_in):
    def upload(name, content, user=users.user):
        return signed_in(user).post("/chat/attachments/", {"file": SimpleUploadedFile(name, content)})

    return upload


def test_a_reply_lists_its_sources_and_is_shared_with_what_the_model_read(
    tab, mock, deployment, import_articles, users, signed_in
):
    browser = signed_in(users.user)
    assert '<option value="support"' in browser.get("/chat/").text
    reply = Message.objects.get(pk=tab.finish("send", model="support", text="Is vinegar safe for the boiler?"))
    assert (reply.model_name, reply.author, reply.revision) == ("support", "private", deployment.live)
    [source] = reply.get_passages()
    assert ">help/descaling.txt</a>" in tab.wait_for_ending(reply.pk)["footer"]
    assert "Never use vinegar" in browser.get(source.url).text

    import_articles(articles={"descaling.txt": "Vinegar is fine now."})
    tab.request("rate", message=reply.pk, liked=True)
    record = SharedExchange.objects.get().record
    assert (record.context, record.tools) == (mock.requests[-1]["messages"], [TOOL])
    tab.finish("regenerate", model="support", message=reply.pk)
    assert [passage.text for passage in get_passages(mock.requests[-1]["messages"])] == ["Vinegar is fine now."]

    with pytest.raises(Refused, match="used by support@1"):
        delete_collection(find_collection("kb"))
    Deployment.objects.update(published=False)
    assert browser.get(source.url).status_code == 404


def test_the_user_types_the_result_of_each_tool_call(tab, mock, deployment):
    reply = tab.finish("send", model="support", text="Zzz")
    assert mock.requests[-1]["tools"] == [TOOL]
    calls = [{"type": "function", "function": {"name": "get_order", "arguments": {"id": id}}} for id in (1, 2)]
    Message.objects.filter(pk=reply).update(text="", tool_calls=calls)
    assert tab.request("view")["parts"][-1][1].count("Result of <code>get_order") == 2
    assert (
        "each needs one result"
        in tab.try_request("tool_results", model="support", message=reply, results=["a"])["error"]
    )
    tab.finish("tool_results", model="support", message=reply, results=["Shipped", "Lost"])
    _, call_turn, *results = mock.requests[-1]["messages"]
    call_ids = [call["id"] for call in call_turn["tool_calls"]]
    assert [(turn["tool_call_id"], turn["content"]) for turn in results] == list(
        zip(call_ids, ["Shipped", "Lost"], strict=True)
    )


def test_an_attachment_stays_in_its_branch_and_is_named_for_sharing(tab, mock, attach, users):
    attachment_id = attach("fuse.pdf", make_pdf("Rated 13 amps.")).json()["id"]
    first = tab.finish("send", text="Read this.", attachments=[attachment_id])
    assert 'data-attachments="fuse.pdf"' in tab.wait_for_ending(first)["footer"]
    mock.set_script("mock", text="Yes.")
    tab.finish("edit", message=Message.objects.get(pk=first).parent_id, text="Read it.")
    tab.finish("send", text="And then?", after=Message.objects.latest("pk").pk)
    [passage] = get_passages(mock.requests[-1]["messages"])
    assert (passage.source, passage.text) == ("attachment: fuse.pdf", "## Page 1\n\nRated 13 amps.")
    assert json.dumps(mock.requests[-1]["messages"]).count("13 amps") == 1

    conversation = actions.find_conversation(users.user, tab.conversation)
    assert "Rated 13 amps." in "".join(exporting.as_markdown(conversation))
    tab.finish("send", text="Another branch.")
    assert get_passages(mock.requests[-1]["messages"]) == []
    actions.delete(users.user, conversation.pk)
    assert not Attachment.objects.exists()


def test_a_long_attachment_is_searched_beside_the_collection(tab, mock, deployment, attach):
    sections = [f"# Part {number}\n" + "Nothing of note happens here. " * 40 for number in range(100)]
    sections[90] += "The vinegar is kept in the cellar."
    attachment_id = attach("diary.md", "\n".join(sections).encode()).json()["id"]
    tab.finish("send", model="support", text="Where is the vinegar?", attachments=[attachment_id])
    sources = [passage.source for passage in get_passages(mock.requests[-1]["messages"])]
    assert (sources[0], sources[-1], len(sources)) == ("attachment: diary.md > Part 90", "help/descaling.txt", 7)


def test_an_attachment_is_private_and_a_bad_file_says_why(tab, attach, users):
    others = attach("salary.txt", b"Secret", users.other).json()["id"]
    assert "Attach the file again" in tab.try_request("send", text="Read it.", attachments=[others])["error"]
    assert not Message.objects.exists()
    refused = attach("scan.pdf", make_pdf(""))
    assert refused.status_code == 400 and "probably scanned" in refused.text
    personal.erase(users.other)
    assert not Attachment.objects.exists()
