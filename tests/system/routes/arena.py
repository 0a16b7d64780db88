ROUTES = {
    "user": "arena:arena arena:battles arena:leaderboard",
    "owner": "arena:battle arena:vote arena:reveal arena:delete",
    "admin": "arena:match",
}
