# user or assistant.
string role
string content
