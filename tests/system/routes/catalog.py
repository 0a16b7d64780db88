ROUTES = {
    "admin": "catalog:list catalog:add catalog:detail catalog:change catalog:export catalog:download",
}
