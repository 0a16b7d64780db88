ROUTES = {
    "public": "accounts:sign_in accounts:join accounts:oidc_begin accounts:oidc_finish",
    "user": "accounts:sign_out accounts:account accounts:create_key accounts:export accounts:erase",
    "owner": "accounts:revoke_key",
    "admin": """accounts:people accounts:change accounts:reset_password accounts:withdraw_invitation
        accounts:audit_log""",
}
