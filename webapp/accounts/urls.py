from django.urls import path

from webapp.accounts.views import account, authentication, oidc, users

app_name = "accounts"
urlpatterns = [
    path("sign-in/", authentication.sign_in, name="sign_in"),
    path("sign-out/", authentication.sign_out, name="sign_out"),
    path("join/<str:token>/", authentication.join, name="join"),
    path("oidc/begin/", oidc.begin, name="oidc_begin"),
    path("oidc/callback/", oidc.finish, name="oidc_finish"),
    path("account/", account.show_account, name="account"),
    path("account/keys/", account.create_key, name="create_key"),
    path("account/keys/<int:pk>/revoke/", account.revoke_key, name="revoke_key"),
    path("account/export/", account.export, name="export"),
    path("account/delete/", account.erase, name="erase"),
    path("people/", users.list_users, name="people"),
    path("people/<int:pk>/", users.update_user, name="change"),
    path("people/<int:pk>/reset/", users.reset_password, name="reset_password"),
    path("people/invitations/<int:pk>/withdraw/", users.withdraw_invitation, name="withdraw_invitation"),
    path("people/log/", users.show_audit_log, name="audit_log"),
]
