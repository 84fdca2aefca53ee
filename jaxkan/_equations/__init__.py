"""`solve`: fitting a network to differential equations and other residuals."""
