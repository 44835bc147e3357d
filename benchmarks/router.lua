-- The load of router.py, as a script for wrk: requests with the given fields, each with an id of its own.
-- Its arguments are "send" or "check", and then the fields.

local start
local sent = 0
local unanswered = {}
local response_ids = {}

local function fail(message)
  io.stderr:write(message, "\n")
  os.exit(1)
end

-- The backend gives a response a new id, and returns the request's as X-Correlation-Id.
local function check(_, fields)
  local request_id, response_id = fields["X-Correlation-Id"], fields["X-Request-Id"]
  if not unanswered[request_id] then
    fail("A request's id did not reach the backend, or was answered twice.")
  elseif not response_id or response_ids[response_id] then
    fail("A response came without an id of its own.")
  end
  unanswered[request_id], response_ids[response_id] = nil, true
end

function init(args)
  start = "GET " .. wrk.path .. " HTTP/1.1\r\n" .. table.concat(args, "\r\n", 2) .. "\r\nX-Request-Id: "
  response = args[1] == "check" and check or nil
end

function request()
  sent = sent + 1
  local id = string.format("%08x%08x%016x", math.random(2 ^ 30), math.random(2 ^ 30), sent)
  if response then
    unanswered[id] = true
  end
  return start .. id .. "\r\n\r\n"
end
