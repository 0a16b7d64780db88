from webapp.documents.models import Collection, Document

ROUTES = {
    "admin": "documents:list documents:import documents:collection documents:remove documents:delete",
    "admin-owned": "documents:document",
}
API = {"admin": "list_collections import_collection get_collection search_collection delete_collection"}


def parameters(users):
    collection = Collection.objects.create(name="help")
    collection.documents.create(path="", status=Document.Status.CURRENT, passage_count=0)
    names = "collection", "document", "remove", "delete"
    return {f"documents:{name}": {"pk": collection.pk} for name in names}
