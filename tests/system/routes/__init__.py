"""Who may use each route, an app to a module.

`ROUTES` maps a kind of access to route names. A route that needs a row of its own gets it from the module's
`parameters(people)`, which returns {route name: {URL parameter: value}}.

`API` maps a role to the operations of the django-ninja API that need it, by their functions' names.
"""
