"""The full-text index of titles and messages: FTS5 on SQLite, and GIN on PostgreSQL. It ignores case and accents.

The database keeps it up to date, so a restored backup has it too. The owner is a term of the index, which makes a
search as fast among a million chats as the person's share of them. A reply enters when it ends, not at each save.
"""

from dataclasses import dataclass
from typing import Any

from django.db import connection, transaction

from webapp.storage import search_terms

MERGE_PAGES = 200  # in one transaction


@dataclass(frozen=True)
class SearchIndex:
    table: str
    column: str
    conversation: str  # the column that holds the conversation's id
    watched: str  # the columns whose change may change the index
    ready: str  # the condition for a row, written {row}, to be in it

    @property
    def name(self) -> str:
        return f"{self.table}_words"

    @property
    def vector(self) -> str:
        """PostgreSQL would take "a.b" for one host name, and refuses a vector of over a megabyte."""
        text = search_terms.build_postgresql_normalization(f"left({self.column}, 200000)")
        words = f"to_tsvector('simple', regexp_replace({text}, '[[:punct:]]', ' ', 'g'))"
        return f"(strip({words}) || array_to_tsvector(ARRAY['@' || owner_id::text]))"

    def build_create_statements(self, vendor: str) -> list[str]:
        table, name = self.table, self.name
        if vendor == "postgresql":
            return [f"CREATE INDEX {name} ON {table} USING gin ({self.vector}) WHERE {self.ready.format(row=table)}"]

        def build_insert(row: str, command: str = "NULL", source: str = "") -> str:
            # The high half of the rowid is the conversation, so that a search need not read the matching rows.
            text = search_terms.build_sqlite_letter_folding(f"{row}.{self.column}")
            values = f"{command}, ({row}.{self.conversation} << 32) + {row}.id, {row}.owner_id, {text}"
            condition = self.ready.format(row=row)
            return f"INSERT INTO {name}({name}, rowid, owner, text) SELECT {values} {source} WHERE {condition}"

        add, remove = build_insert("new"), build_insert("old", "'delete'")
        differs = " OR ".join(f"old.{column} IS NOT new.{column}" for column in self.watched.split(", "))
        matters = f"({self.ready.format(row='old')} OR {self.ready.format(row='new')}) AND ({differs})"
        return [
            f"CREATE VIRTUAL TABLE {name} USING fts5(owner, text, content='', detail=column, columnsize=0,"
            " tokenize='unicode61 remove_diacritics 2')",
            f"{build_insert(table, source=f'FROM {table}')} ORDER BY 2",
            f"CREATE TRIGGER {name}_add AFTER INSERT ON {table} BEGIN {add}; END",
            f"CREATE TRIGGER {name}_remove AFTER DELETE ON {table} BEGIN {remove}; END",
            f"CREATE TRIGGER {name}_change AFTER UPDATE ON {table} WHEN {matters} BEGIN {remove}; {add}; END",
        ]

    def build_drop_statements(self, vendor: str) -> list[str]:
        if vendor == "postgresql":
            return [f"DROP INDEX {self.name}"]
        return [*(f"DROP TRIGGER {self.name}_{on}" for on in ("add", "remove", "change")), f"DROP TABLE {self.name}"]

    def find_conversations(self, owner: int, word: str, prefix: bool) -> set[int]:
        """Those with a row that has the word, or with `prefix`, a word that starts with it."""
        if connection.vendor == "postgresql":
            term = search_terms.build_postgresql_normalization("%s")
            sql = (
                f"SELECT DISTINCT {self.conversation} FROM {self.table} WHERE {self.ready.format(row=self.table)}"
                f" AND {self.vector} @@ (to_tsquery('simple', {term}) && %s::tsquery)"
            )
            values = [word + ":*" * prefix, f"@{owner}"]
        else:
            sql = f"SELECT rowid >> 32 FROM {self.name}(%s)"
            values = [f'owner:"{owner}" text:"{search_terms.fold_letters(word)}"' + "*" * prefix]
        with connection.cursor() as cursor:
            cursor.execute(sql, values)
            return {row[0] for row in cursor.fetchall()}

    def purge(self) -> None:
        """Both kinds of index keep the words of deleted rows until they are rewritten. Chats go on meanwhile."""
        if connection.vendor == "postgresql":
            return transaction.on_commit(lambda: _execute(f"REINDEX INDEX CONCURRENTLY {self.name}"))
        pages = -MERGE_PAGES  # a negative number starts a merge of all segments, and a positive one goes on with it
        while True:
            before = _execute("SELECT total_changes()")
            _execute(f"INSERT INTO {self.name}({self.name}, rank) VALUES ('merge', {pages})")
            if _execute("SELECT total_changes()") - before < 2:
                return
            pages = MERGE_PAGES


def _execute(sql: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


TITLES = SearchIndex("chat_conversation", "title", "id", "title", "{row}.title <> ''")
TEXTS = SearchIndex("chat_message", "text", "conversation_id", "lease, text", "{row}.lease IS NULL")
INDEXES = (TITLES, TEXTS)


def install(apps: Any, editor: Any) -> None:
    for index in INDEXES:
        for statement in index.build_create_statements(editor.connection.vendor):
            editor.execute(statement, None)


def uninstall(apps: Any, editor: Any) -> None:
    for index in INDEXES:
        for statement in index.build_drop_statements(editor.connection.vendor):
            editor.execute(statement, None)
