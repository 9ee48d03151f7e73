HOSTILE = (
    "</script><img src=x onerror=alert(1)>",
    "<a href='javascript:alert(2)'>%{x}</a><!--",
    "__proto__",
    "\"'`${alert(3)}\\ \u2028\U0001f525" + "w" * 300,
)
