target: "default/wbe\e[0m"
frontends: [{verdict: not-a-service, reason: no Service has that name}]
suggestions: [default/web, shop/web]
