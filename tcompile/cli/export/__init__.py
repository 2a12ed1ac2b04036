"""`tcompile export`: a function as one file that needs only torch and triton."""
