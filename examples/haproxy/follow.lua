-- Keeps the slots of the backend `replicas` in step with dispatch's list of ready replicas.

local url = os.getenv("DISPATCH_URL") .. "/dispatch/v1/discovery?format=text&service=" .. os.getenv("SERVICE")
local headers = {authorization = {"Bearer " .. os.getenv("DISPATCH_TOKEN")}}
local address_in = {} -- by the slot's name

local function follow(list)
  local missing = {}
  for address in list:gmatch("%S+") do missing[address] = true end
  local slots, unlisted = core.backends.replicas.servers, {}
  for name, address in pairs(address_in) do
    if missing[address] then missing[address] = nil else table.insert(unlisted, name) end
  end
  -- New replicas go in before old ones come out, so that no request finds the backend empty.
  for name, slot in pairs(slots) do
    local address = next(missing)
    if address and not address_in[name] then
      local host, port = address:match("^%[?(.-)%]?:(%d+)$")
      slot:set_addr(host, port)
      slot:set_ready()
      address_in[name], missing[address] = address, nil
    end
  end
  for _, name in ipairs(unlisted) do
    slots[name]:set_maint()
    address_in[name] = nil
  end
end

core.register_task(function()
  while true do
    -- While dispatch does not answer, the replicas run on, so the last list stays in force.
    local reply = core.httpclient():get{url = url, headers = headers, timeout = 2000}
    if reply and reply.status == 200 then follow(reply.body or "") end
    core.msleep(500)
  end
end)
